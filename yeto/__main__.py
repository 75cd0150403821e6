from yeto.cli.main import main

main()
