name: napari-cmdnet
display_name: CMD-Net
visibility: public
categories: [Segmentation, Annotation, Measurement, IO]
contributions:
  commands:
    - id: napari-cmdnet.segment
      title: Segment
      python_name: napari_cmdnet.plugin.segment.widget:SegmentWidget
    - id: napari-cmdnet.read
      title: Open a slide, image or result
      python_name: napari_cmdnet.plugin.readers:get_reader
    - id: napari-cmdnet.sample
      title: Colon glands
      python_name: napari_cmdnet.plugin.readers:sample_layers
  widgets:
    - command: napari-cmdnet.segment
      display_name: Segment
      tabify: true
  menus:
    napari/layers/segment:
      - command: napari-cmdnet.segment
  readers:
    - command: napari-cmdnet.read
      accepts_directories: true
      filename_patterns:
        ["*.svs", "*.ndpi", "*.tif", "*.tiff", "*.btf", "*.tf8", "*.qptiff", "*.mrxs", "*.vms",
         "*.vmu", "*.scn", "*.bif", "*.svslide", "*.dcm", "*.zarr", "*.partial", "*.png", "*.jpg",
         "*.jpeg", "*.bmp", "*.webp", "*.jp2"]
  sample_data:
    - command: napari-cmdnet.sample
      key: glands
      display_name: Colon glands
