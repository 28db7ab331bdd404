"""Conductors that share their registrations through etcd. Each follows every stream itself."""
