"""From labels, corrections and regions to the tables of a cohort.

The data takes these steps, each of which has its own module:

1. A `Member` is one stored set of labels, and a `Cohort` lists and opens them.
2. A `Specimen` is a `LabelPlane` with its regions and corrections.
3. A `Measurement` holds the sums over a specimen's pixels.
4. `ObjectRows` and `PlaneRows` turn those sums into the columns of one plane.
   `Classifiers` add predicted classes, if those are wanted.
5. `Tables` joins the planes.

`Pipeline` runs the steps, both for `measure` in Python and for `write_tables`.
"""
