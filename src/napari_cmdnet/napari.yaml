name: napari-cmdnet
display_name: CMD-Net
visibility: public
categories: [Segmentation, Annotation, Measurement, IO]
contributions:
  commands:
    - id: napari-cmdnet.study
      title: Study
      python_name: napari_cmdnet.plugin.study.menu:StudyEntry
    - id: napari-cmdnet.segment
      title: Segment
      python_name: napari_cmdnet.plugin.study.menu:SegmentEntry
    - id: napari-cmdnet.correct
      title: Correct
      python_name: napari_cmdnet.plugin.study.menu:CorrectEntry
    - id: napari-cmdnet.finetune
      title: Fine-tune
      python_name: napari_cmdnet.plugin.study.menu:FineTuneEntry
    - id: napari-cmdnet.rates
      title: Rate field
      python_name: napari_cmdnet.plugin.study.menu:RateFieldEntry
    - id: napari-cmdnet.measure
      title: Measure and export
      python_name: napari_cmdnet.plugin.study.menu:MeasureEntry
    - id: napari-cmdnet.read_outlines
      title: Open outlines from QuPath, ImageJ, ImageScope, ASAP, LabelMe or COCO as labels
      python_name: napari_cmdnet.plugin.io.importing:get_reader
    - id: napari-cmdnet.write_labels
      title: Save labels
      python_name: napari_cmdnet.plugin.io.writers:write_labels
    - id: napari-cmdnet.read
      title: Open a slide, image or result
      python_name: napari_cmdnet.plugin.io.readers:get_reader
    - id: napari-cmdnet.sample
      title: Colon glands
      python_name: napari_cmdnet.plugin.io.readers:sample_layers
  widgets:
    - {command: napari-cmdnet.study, display_name: Study, tabify: true}
    - {command: napari-cmdnet.segment, display_name: Segment, tabify: true}
    - {command: napari-cmdnet.correct, display_name: Correct, tabify: true}
    - {command: napari-cmdnet.finetune, display_name: Fine-tune, tabify: true}
    - {command: napari-cmdnet.rates, display_name: Rate field, tabify: true}
    - {command: napari-cmdnet.measure, display_name: Measure and export, tabify: true}
  menus:
    napari/layers/segment:
      - command: napari-cmdnet.study
      - command: napari-cmdnet.segment
      - command: napari-cmdnet.finetune
    napari/layers/annotate:
      - command: napari-cmdnet.correct
    napari/layers/measure:
      - command: napari-cmdnet.rates
      - command: napari-cmdnet.measure
  writers:
    - command: napari-cmdnet.write_labels
      display_name: Label TIFF
      layer_types: [labels]
      filename_extensions: [.tif, .tiff]
    - command: napari-cmdnet.write_labels
      display_name: QuPath GeoJSON
      layer_types: [labels]
      filename_extensions: [.geojson]
    - command: napari-cmdnet.write_labels
      display_name: ImageJ ROIs
      layer_types: [labels]
      filename_extensions: [.zip]
    - command: napari-cmdnet.write_labels
      display_name: OME-Zarr labels
      layer_types: [labels]
      filename_extensions: [.zarr]
  readers:
    - command: napari-cmdnet.read_outlines
      filename_patterns: ["*.geojson", "*.json", "*.gz", "*.roi", "*.zip", "*.xml"]
    - command: napari-cmdnet.read
      accepts_directories: true
      filename_patterns:
        ["*.svs", "*.ndpi", "*.tif", "*.tiff", "*.btf", "*.tf8", "*.qptiff", "*.mrxs", "*.vms",
         "*.vmu", "*.scn", "*.bif", "*.svslide", "*.dcm", "*.czi", "*.zarr", "*.partial", "*.png",
         "*.jpg", "*.jpeg", "*.bmp", "*.webp", "*.jp2"]
  sample_data:
    - command: napari-cmdnet.sample
      key: glands
      display_name: Colon glands
