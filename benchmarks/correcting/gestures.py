"""How many gestures it takes to correct `glands` on GlaS testA and testB.

    python -m benchmarks.correcting.gestures [--json] [--set test|perturbed|unseen] [--seed N]

A simulated user knows the truth, but only clicks and draws strokes of at most 4 points, each off
by 5 pixels in a random direction, through the functions that the widget calls. They make the most
promising gesture of any image, and undo it if it did harm, until both targets are met. Every
gesture counts: those that did nothing and those that were undone too.
"""

import argparse
import json
from collections import Counter
from dataclasses import astuple

import numpy as np

from benchmarks.correcting.cases import SETS, add_options, load_cases
from benchmarks.correcting.simulated_user import MAX_POINTS, Look, judged
from napari_cmdnet.editing.change import NothingChanged
from napari_cmdnet.editing.review import ReviewQueue
from napari_cmdnet.evaluation.scores import Matching, Scores

F1, DICE = 0.97, 0.94
TREMOR = 5
GIVE_UP = 8
"""Gestures per image."""
TRUST = {
    "delete": 1,
    "merge": 1,
    "split": 0.9,
    "outline box": 0.8,
    "outline click": 0.75,
    "draw": 0.7,
    "reshape in": 0.6,
    "reshape out": 0.55,
    "outline anew": 0.4,
}
"""The share of their hope that the user expects of a gesture."""
DISAPPOINTMENT = 0.4
"""By how much each earlier try at the same flaw lowers that."""


def swapped(pooled, old, new):
    return Scores(*(p - o + n for p, o, n in zip(*map(astuple, (pooled, old, new)), strict=True)))


class Session:
    def __init__(self, cases, seed):
        self.cases, self.random = cases, np.random.default_rng(seed)
        self.scores = [judged(case.labels, case.truth) for case in cases]
        self.looks = [Look(case.labels, case.truth) for case in cases]
        self.plans = [look.plans() for look in self.looks]
        self.tries, self.outcomes = Counter(), Counter()
        self.history = [self.pooled]

    @property
    def pooled(self):
        return sum(self.scores, Scores())

    @property
    def gestures(self):
        return self.outcomes.total()

    def run(self, limit=GIVE_UP):
        while self.gestures < limit * len(self.cases):
            if self.pooled.f1 >= F1 and self.pooled.dice >= DICE:
                break
            promise, index, plan = max(self._promises(), key=lambda p: p[0], default=(0, 0, None))
            if promise <= 0:
                break
            self.tries[index, plan.name, plan.flaw] += 1
            self.outcomes[plan.name, self._attempt(index, plan)] += 1
            self.history.append(self.pooled)
        return self

    def _gain(self, before, after):
        """A measure that has met its target matters less."""
        now = self.history[-1]
        f1, dice = (1 if short else 0.1 for short in (now.f1 < F1, now.dice < DICE))
        return f1 * (after.f1 - before.f1) + dice * (after.dice - before.dice)

    def _promises(self):
        seen = sum((look.now for look in self.looks), Scores())
        for index, (look, plans) in enumerate(zip(self.looks, self.plans, strict=True)):
            rest = swapped(seen, look.now, Scores())
            for plan in plans:
                trust = TRUST[plan.name] * DISAPPOINTMENT ** self.tries[index, plan.name, plan.flaw]
                yield trust * self._gain(seen, rest + plan.hope), index, plan

    def _attempt(self, index, plan):
        case, aim = self.cases[index], plan.aim()
        assert len(aim) <= MAX_POINTS
        angles = self.random.uniform(0, 2 * np.pi, len(aim))
        stroke = aim + TREMOR * np.stack((np.sin(angles), np.cos(angles)), 1)
        try:
            change = plan.tool(case.scene, stroke)
        except NothingChanged:
            return "did nothing"
        change.apply(case.labels)
        case.next_label = max(case.next_label, max(change.touched) + 1)
        scores, before = judged(case.labels, case.truth), self.pooled
        if self._gain(before, swapped(before, self.scores[index], scores)) < 0:
            change.reversed().apply(case.labels)
            return "undone"
        self.scores[index], self.looks[index] = scores, Look(case.labels, case.truth)
        self.plans[index] = self.looks[index].plans()
        return "kept"


def wrong_objects(case, doubts):
    """For each error that F1 counts, the indices of the doubts that lead the user to it.

    A false gland is found at its own entry. A missed one is found at a possible miss whose place
    is inside it, or at the entry of the gland that covers most of it, as in a false merge.
    """
    matching = Matching(case.labels, case.truth)
    names, hits = np.unique(case.labels[case.labels != 0]), matching.hits()
    entry = {doubt.label: index for index, doubt in enumerate(doubts) if doubt.label}
    errors = [[entry[name]] for name in names[~hits]]
    found = set(matching.partners(of_truth=False)[0][hits])
    for true, (cover, shared) in enumerate(zip(*matching.partners(of_truth=True), strict=True)):
        if true not in found:
            misses = [
                index
                for index, doubt in enumerate(doubts)
                if not doubt.label and matching.truth.labels[doubt.place] == true + 1
            ]
            errors.append(misses + ([entry[names[cover]]] if shared else []))
    return errors


def errors_in_first_fifth(cases, queues):
    """With one queue over all images, as on a slide, and with a queue for each image."""
    fifths = [sum(doubt.label != 0 for doubt in queue) / 5 for queue in queues]
    entries = [
        (-d.score, case, i) for case, queue in enumerate(queues) for i, d in enumerate(queue)
    ]
    first = {entry[1:] for entry in sorted(entries)[: round(sum(fifths))]}
    errors = [
        (case, leads)
        for case, queue in enumerate(queues)
        for leads in wrong_objects(cases[case], queue)
    ]
    pooled = [any((case, index) in first for index in leads) for case, leads in errors]
    apart = [any(index < round(fifths[case]) for index in leads) for case, leads in errors]
    return float(np.mean(pooled)), float(np.mean(apart))


def report(session):
    count = len(session.cases)
    print("gestures per image      F1    Dice")
    for done in [*range(0, session.gestures, count), session.gestures]:
        scores = session.history[done]
        print(f"{done / count:18.2f}  {scores.f1:.4f}  {scores.dice:.4f}")
    outcomes = "kept", "undone", "did nothing"
    print(f"\n{'':13}", *(f"{outcome:>12}" for outcome in outcomes))
    for name in TRUST:
        print(f"{name:13}", *(f"{session.outcomes[name, outcome]:12}" for outcome in outcomes))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_options(parser)
    parser.add_argument("--set", choices=SETS, default="test")
    parser.add_argument("--seed", type=int, default=0, help="of the user's unsteady hand")
    parser.add_argument("--no-maps", action="store_true", help="as for labels from elsewhere")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    cases = load_cases(options.set, options)
    if options.no_maps:
        for case in cases:
            case.maps = None
    queues = [list(ReviewQueue.of(case.scene)) for case in cases]
    pooled, apart = errors_in_first_fifth(cases, queues)
    session = Session(cases, options.seed).run()
    if options.json:
        figures = {
            "f1": session.pooled.f1,
            "dice": session.pooled.dice,
            "gestures_per_image": session.gestures / len(cases),
            "errors_in_first_fifth": pooled,
        }
        print(json.dumps(figures))
    else:
        report(session)
        print(f"\nErrors in the first fifth: {pooled:.3f} of one queue, {apart:.3f} image by image")


if __name__ == "__main__":
    main()
