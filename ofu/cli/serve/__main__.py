from ofu.cli.serve import main

main()
