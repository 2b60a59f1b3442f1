"""The dock that leads through a study, with the other widgets as its steps."""
