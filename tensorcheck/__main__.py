from tensorcheck.cli import main

main()
