"""The state of one viewer that its widgets share: images, results and corrections as layers."""
