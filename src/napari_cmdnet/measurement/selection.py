"""Choose the stored labels to measure: each image once, for each kind of object."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from napari_cmdnet.measurement.image_search import Found, Lost
from napari_cmdnet.measurement.members import Member

_PRESENT, _MISSING, _CHANGED = range(3)


@dataclass(frozen=True)
class _Claim:
    """The part of a file that a member would stand for in the tables."""

    member: Member
    state: int = _MISSING
    scene: int | None = None
    plane: str = ""

    def overlaps(self, other: "_Claim") -> bool:
        """A scene or plane that is not stated may be any."""
        pairs = (self.scene, other.scene), (self.plane, other.plane)
        return all(not own or not others or own == others for own, others in pairs)


def once_each(
    members: list[Member], search: Callable[[Member], Found | Lost]
) -> tuple[list[Member], list[str]]:
    """The members to measure, and a sentence for each that is left out.

    Two members are of one image if they have the same pixels, or come from the same part of one
    file. Of those, one whose image is still there as it was is kept, or else the first. Images are
    opened only to settle such a case.
    """
    claims = {
        member: _Claim(member, _MISSING, member.notes.scene, member.plane) for member in members
    }
    for group in _contested(list(claims.values())):
        claims |= {claim.member: _checked(claim, search(claim.member)) for claim in group}
    kept: list[Member] = []
    left_out: list[str] = []
    winners: dict[Hashable, list[_Claim]] = defaultdict(list)
    for claim in sorted(claims.values(), key=lambda claim: claim.state):
        member, keys = claim.member, _keys(claim.member)
        rivals = (other for key in keys for other in winners[key] if _are_rivals(claim, other))
        if claim.state == _CHANGED:
            left_out.append(has_changed(member))
        elif rival := next(rivals, None):
            left_out += _why(member, rival.member)
        else:
            kept.append(member)
            for key in keys:
                winners[key].append(claim)
    return kept, left_out


def has_changed(member: Member) -> str:
    return (
        f"{member.name} has changed since it was segmented, and only a result of its present "
        f"pixels is measured. Left out: {member}."
    )


def several_label_sets(members: list[Member]) -> list[str]:
    """Labels that no model made may be a second opinion, or a copy that would double a count."""
    by_image = defaultdict(list)
    for member in members:
        by_image[member.identity].append(member)
    return [
        f"{sets[0].name} has {len(sets)} sets of labels, and each has its own rows. Do not add "
        "them up if they outline the same objects. See the columns objects and label_set."
        for sets in by_image.values()
        if len(sets) > 1 and any(member.label_set for member in sets)
    ]


def _keys(member: Member) -> list[Hashable]:
    """Members that may be rivals share one of these."""
    images = [member.identity, member.image] if member.has_path else [member.identity]
    return [(member.objects, member.label_set, image) for image in images]


def _are_rivals(one: _Claim, other: _Claim) -> bool:
    """Of two that share a key. Two scenes of one file are two images, even if they look alike."""
    if one.member.image == other.member.image and one.scene and other.scene:
        return one.overlaps(other)
    return one.member.identity == other.member.identity or one.overlaps(other)


def _contested(claims: list[_Claim]) -> list[list[_Claim]]:
    """The groups of rivals between which the images themselves may decide."""
    groups = defaultdict(list)
    for claim in claims:
        for key in _keys(claim.member):
            groups[key].append(claim)

    def is_contested(group: list[_Claim]) -> bool:
        # Formats and models of one image are alike here, and the planes of a stack do not overlap.
        images = {(claim.member.image, claim.member.identity): claim for claim in group}
        distinct = list(images.values())
        planes = {claim.plane for claim in distinct}
        if "" not in planes and len(planes) == len(distinct):
            return False
        pairs = ((one, other) for at, one in enumerate(distinct) for other in distinct[:at])
        return any(_are_rivals(*pair) for pair in pairs)

    return list(filter(is_contested, groups.values()))


def _checked(claim: _Claim, found: Found | Lost) -> _Claim:
    if isinstance(found, Found):
        plane = str(found.plane) if found.plane else ""
        return _Claim(claim.member, _PRESENT, found.image.scene, plane)
    state = _CHANGED if found is Lost.CHANGED else _MISSING
    return _Claim(claim.member, state, claim.scene, claim.plane)


def _why(member: Member, kept: Member) -> list[str]:
    """Nothing if it is the same run of the same file, in another format or since corrected."""
    same_run = {run.digest for run in member.runs} & {run.digest for run in kept.runs}
    is_same_file = member.image == kept.image or not (member.has_path and kept.has_path)
    if same_run and is_same_file and not member.is_edited:
        return []
    choice = f"Measured: {kept}. Left out: {member}."
    if is_same_file:
        return [f"{member.name} has several results. {choice}"]
    return [f"{member.name} has the same pixels as {kept.name}, so they count once. {choice}"]
