"""Whether the report's size summary puts EBHI's grades in the order that the true masks give."""

from benchmarks.common import parser_for
from benchmarks.reporting.ebhi import image_table
from napari_cmdnet import report

SUMMARIES = ("typical_area_um2", "uncut_area_median_um2")


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--split", choices=("train", "test"), default="test")
    arguments = parser.parse_args()
    tables = {
        "model": image_table(arguments, lumens=False),
        "masks": image_table(arguments, from_masks=True),
    }
    for column in SUMMARIES:
        for unit in ("case", "image"):
            groups = {
                name: report(table, "grade", unit, measures=[column]).groups.set_index("group")
                for name, table in tables.items()
            }
            medians = groups["masks"][["n"]].assign(
                masks=groups["masks"]["median"], model=groups["model"]["median"]
            )
            print(f"\n{column}, median of each {unit}")
            print(medians.sort_values("masks").round().to_string())
            is_same = medians["masks"].rank().equals(medians["model"].rank())
            print(f"The order is {'the same' if is_same else 'NOT the same'}.")
        model, masks = (table[column] for table in tables.values())
        print(f"Rank correlation over images: {model.corr(masks, 'spearman'):.3f}")
        print(f"Images without a value: {model.isna().sum()} of {len(model)}")


if __name__ == "__main__":
    main()
