name: napari-cmdnet
display_name: CMD-Net
