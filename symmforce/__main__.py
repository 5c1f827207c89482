from symmforce.cli import main

main()
