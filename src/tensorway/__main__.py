from tensorway.cli import main

main()
