from gpudeck.model.errors import InputError


class SandboxError(InputError):
    """The sandbox cannot start. Like any InputError, it is shown as one line."""
