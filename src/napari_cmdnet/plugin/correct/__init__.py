"""The Correct widget, and the link between Labels layers and their saved corrections."""
