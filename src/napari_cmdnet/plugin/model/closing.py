"""Close images together with all that this plugin has laid over them."""

from napari.layers import Labels, Layer

from napari_cmdnet.plugin.model.image_layers import IS_SAMPLE, OUTPUT, ImageInput
from napari_cmdnet.plugin.model.regions import NamedRegions
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.workspace import Workspace


def close_images(workspace: Workspace, also: list[Layer] | None = None) -> None:
    """Remove the images that can be opened again, with their results and their saved corrections.

    An image that has no file stays, and so does any layer of the user's own. Call this inside
    `layers.batched_update()`, or napari collects garbage for each layer.

    Args:
        workspace: Whose viewer it is.
        also: Further layers to remove, if they are still there.
    """
    layers = workspace.viewer.layers
    sessions = Sessions.of(workspace)
    NamedRegions.of(workspace).collect()
    closing = [chosen for chosen in workspace.inputs if _can_be_reopened(chosen)]
    staying = [chosen for chosen in workspace.inputs if chosen not in closing]
    going = {layer for chosen in closing for layer in chosen.layers} | set(also or ())
    going |= {layer for layer in layers if OUTPUT in layer.metadata}
    for output in workspace.outputs:
        if output.input in staying:
            going -= set(output.layers.values())
    for session in sessions.all:
        session.collect(everywhere=True)
        image = sessions.image_of(session)
        if image in staying:
            going -= set(session.layers)
        elif image and session.corrections.entries:
            going |= set(session.layers)
    for layer in layers:
        is_left_behind = isinstance(layer, Labels) and layer not in going
        if is_left_behind and sessions.binding(layer).image in closing:
            layer.visible = False  # or they would pass for the next image's
    for layer in list(reversed(layers)):  # from the top, so that labels go before their images
        if layer in going and layer in layers:
            layers.remove(layer)


def _can_be_reopened(chosen: ImageInput) -> bool:
    return chosen.path is not None or IS_SAMPLE in chosen.layer.metadata
