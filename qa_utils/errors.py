"""The errors that scripts print without a traceback."""


class UserError(Exception):
    """A fault in the input or the flags. Its message names the file, the record and the cause."""


class TrainingStopped(Exception):
    """A signal stopped training after its state was saved. The same call resumes it."""
