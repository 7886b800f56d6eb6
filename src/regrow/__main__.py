from regrow.cli.main import main

main()
