from photograft.cli import main

main()
