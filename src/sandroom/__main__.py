from sandroom.cli import main

main()
