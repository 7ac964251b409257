"""How a call to the API server can fail."""

from http import HTTPStatus


class KubeError(Exception):
    pass


class Unreachable(KubeError):
    """No answer came. A write may or may not have happened."""


class ApiError(KubeError):
    def __init__(self, status: int, message: str, *, retry_after_s: float = 0.0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_s = retry_after_s

    @property
    def is_refusal(self) -> bool:
        """Whether the write certainly did not happen. After a timeout or a 5xx it still may."""
        is_clients_fault = 400 <= self.status < 500 and self.status != HTTPStatus.REQUEST_TIMEOUT
        return is_clients_fault or self.is_too_large

    @property
    def is_too_large(self) -> bool:
        """The API server passes etcd's refusals of a large object on as plain internal errors."""
        said = ("request is too large", "message larger than max")
        return self.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE or (
            self.status == HTTPStatus.INTERNAL_SERVER_ERROR
            and any(each in str(self) for each in said)
        )

    @property
    def is_not_found(self) -> bool:
        return self.status == HTTPStatus.NOT_FOUND

    @property
    def is_conflict(self) -> bool:
        return self.status == HTTPStatus.CONFLICT
