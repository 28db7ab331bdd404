"""The indexes under test, each in a process of its own behind one interface."""
