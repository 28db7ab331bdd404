from kvconductor.cli import main

main()
