"""What the client raises and warns of."""


class EvalqError(Exception):
    """evalq could not do what was asked."""


class InputError(EvalqError):
    """The eval, its dataset, an option or a run's id is wrong. The message names the cause and the place."""


class ServiceError(EvalqError):
    """A coordinator, a database or a sandbox could not be reached, or refused."""


class RunWarning(UserWarning):
    """A run ended with errored or unscored trials or a failed metric, missed its `require`, or did not finish."""
