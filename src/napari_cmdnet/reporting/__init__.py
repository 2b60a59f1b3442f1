"""Compare the groups of a study, and write the report.

The data takes these steps, each of which has its own module:

1. `reading` gives the table of images as text, however a spreadsheet has saved it.
2. `measures` says what is compared, and `units` gives each patient one value of each measure.
3. `comparing` describes the groups and compares them, with the tests in `rank_tests`.
4. `cautions` lists what a reader should know, and `methods` writes the methods, with `citations`.
5. `plots` and `page` draw the report, and `folder` writes its files.

`report` runs the steps.
"""
