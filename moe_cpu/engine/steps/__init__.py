"""The kinds of step that a plan can list, one module each."""
