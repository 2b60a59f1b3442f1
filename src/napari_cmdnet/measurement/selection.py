"""Choose the stored labels to measure: each image once, for each kind of object."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import combinations

from napari_cmdnet.measurement.image_search import FoundImage, LostImage
from napari_cmdnet.measurement.members import Member


class _ImageStatus(IntEnum):
    """What became of a member's image. Between two members, the lower wins."""

    PRESENT = 0
    MISSING = 1
    """Or not looked for."""
    CHANGED = 2


@dataclass(frozen=True)
class _Claim:
    """The part of a file that a member would stand for in the tables."""

    member: Member
    status: _ImageStatus
    scene: int | None
    plane: str

    def overlaps(self, other: "_Claim") -> bool:
        """Return whether both may be of one scene and plane. One that is not stated may be any."""
        pairs = (self.scene, other.scene), (self.plane, other.plane)
        return all(not own or not others or own == others for own, others in pairs)


def deduplicate(
    members: list[Member], find_image: Callable[[Member], FoundImage | LostImage]
) -> tuple[list[Member], list[str]]:
    """Keep one member for each image and kind of object.

    Two members are of one image if they have the same pixels, or come from the same part of one
    file. Of those, one whose image is still there as it was is kept, or else the first. Images are
    opened only to settle such a case.

    Returns:
        The members to measure, and a sentence for each that is left out.
    """
    claims = {
        member: _Claim(member, _ImageStatus.MISSING, member.notes.scene, member.plane)
        for member in members
    }
    for group in _contested_groups(list(claims.values())):
        for claim in group:
            claims[claim.member] = _update_claim(claim, find_image(claim.member))

    kept: list[Member] = []
    left_out: list[str] = []
    winners: dict[Hashable, list[_Claim]] = defaultdict(list)
    for claim in sorted(claims.values(), key=lambda claim: claim.status):
        member = claim.member
        keys = _rival_keys(member)
        rivals = (other for key in keys for other in winners[key] if _are_rivals(claim, other))
        if claim.status is _ImageStatus.CHANGED:
            left_out.append(changed_image_message(member))
        elif rival := next(rivals, None):
            left_out += _explain_choice(member, rival.member)
        else:
            kept.append(member)
            for key in keys:
                winners[key].append(claim)
    return kept, left_out


def changed_image_message(member: Member) -> str:
    """Return the sentence for a member that is left out because its image has changed."""
    return (
        f"{member.name} has changed since it was segmented, and only a result of its present "
        f"pixels is measured. Left out: {member}."
    )


def warn_of_several_label_sets(members: list[Member]) -> list[str]:
    """Return a warning for each image that keeps more than one set of labels.

    Labels that no model made may be a second opinion, or a copy that would double a count.
    """
    by_image = defaultdict(list)
    for member in members:
        by_image[member.identity].append(member)
    return [
        f"{sets[0].name} has {len(sets)} sets of labels, and each has its own rows. Do not add "
        "them up if they outline the same objects. See the columns objects and label_set."
        for sets in by_image.values()
        if len(sets) > 1 and any(member.label_set for member in sets)
    ]


def _rival_keys(member: Member) -> list[Hashable]:
    """Return keys of which members that may be of one image share at least one."""
    images = [member.identity, member.image] if member.has_path else [member.identity]
    return [(member.objects, member.label_set, image) for image in images]


def _are_rivals(one: _Claim, other: _Claim) -> bool:
    """Return whether two claims that share a key are of one image.

    Two scenes of one file are two images, even if they look alike.
    """
    if one.member.image == other.member.image and one.scene and other.scene:
        return one.overlaps(other)
    return one.member.identity == other.member.identity or one.overlaps(other)


def _contested_groups(claims: list[_Claim]) -> list[list[_Claim]]:
    """Return the groups of rivals between which the images themselves may decide."""
    groups = defaultdict(list)
    for claim in claims:
        for key in _rival_keys(claim.member):
            groups[key].append(claim)
    return [group for group in groups.values() if _is_contested(group)]


def _is_contested(group: list[_Claim]) -> bool:
    # Formats and models of one image are alike here, and the planes of a stack do not overlap.
    by_image = {(claim.member.image, claim.member.identity): claim for claim in group}
    planes = {claim.plane for claim in by_image.values()}
    if "" not in planes and len(planes) == len(by_image):
        return False
    return any(_are_rivals(one, other) for one, other in combinations(by_image.values(), 2))


def _update_claim(claim: _Claim, found: FoundImage | LostImage) -> _Claim:
    """Correct a claim by what the search for its image has shown."""
    if isinstance(found, FoundImage):
        plane = str(found.plane) if found.plane else ""
        return _Claim(claim.member, _ImageStatus.PRESENT, found.image.scene, plane)
    status = _ImageStatus.CHANGED if found is LostImage.CHANGED else _ImageStatus.MISSING
    return replace(claim, status=status)


def _explain_choice(member: Member, kept: Member) -> list[str]:
    """Return a sentence on why `member` gives way to `kept`.

    There is none if it is the same run of the same file, in another format or since corrected.
    """
    shared_runs = {run.digest for run in member.runs} & {run.digest for run in kept.runs}
    is_same_file = member.image == kept.image or not (member.has_path and kept.has_path)
    if shared_runs and is_same_file and not member.is_edited:
        return []
    choice = f"Measured: {kept}. Left out: {member}."
    if is_same_file:
        return [f"{member.name} has several results. {choice}"]
    return [f"{member.name} has the same pixels as {kept.name}, so they count once. {choice}"]
