from firedamp.cli.app import main

main()
