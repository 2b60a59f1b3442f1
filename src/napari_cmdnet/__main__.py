from napari_cmdnet.cli import main

main()
