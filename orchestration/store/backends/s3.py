"""Makes requests to S3, on AWS or any compatible endpoint, with boto3's usual credentials and settings."""

import os
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import boto3
import botocore.session
from boto3.exceptions import Boto3Error, RetriesExceededError
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError, IncompleteReadError
from botocore.exceptions import ConnectionError as EndpointError
from botocore.paginate import Paginator

from unlearn_core.errors import InputError

CONNECTION_COUNT = 16
# boto3's own retries are exhausted within a few seconds, and do not cover a truncated body.
RETRY_TIMEOUT_SECONDS = 60
_TRANSIENT_ERRORS = (EndpointError, HTTPClientError, IncompleteReadError, RetriesExceededError)


@cache
def get_client() -> Any:
    config = Config(
        retries={"mode": "standard"},
        connect_timeout=5,
        read_timeout=30,
        max_pool_connections=2 * CONNECTION_COUNT,
    )
    return boto3.Session().client("s3", config=config)


os.register_at_fork(after_in_child=get_client.cache_clear)  # its connections are the parent's


def split_uri(uri: str) -> tuple[str, str]:
    """Returns the bucket and key of `uri`. Unlike in a URL, `?` and `#` are ordinary characters in a key."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    if not bucket or "@" in bucket or ":" in bucket:
        raise InputError(
            "an S3 location is s3://BUCKET/PREFIX, with credentials given as for the AWS command line",
            code="invalid_address",
        )
    return bucket, key


def call_with_retries[T](
    uri: str, action: Callable[[], T], timeout_seconds: float = RETRY_TIMEOUT_SECONDS
) -> T:
    """Calls `action`, and retries connection errors and HTTP 5xx for `timeout_seconds`.

    Any failure is raised as an `OSError` that names `uri`.
    """
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            return action()
        except (ClientError, BotoCoreError, Boto3Error) as error:
            # A failed upload wraps the `ClientError` in another exception.
            cause = error.__context__ if isinstance(error.__context__, ClientError) else error
            status = 0
            if isinstance(cause, ClientError):
                status = cause.response["ResponseMetadata"].get("HTTPStatusCode", 0)
            if not (isinstance(error, _TRANSIENT_ERRORS) or status >= 500) or time.monotonic() > deadline:
                raise _to_os_error(uri, cause) from None
        time.sleep(1)


def _to_os_error(uri: str, error: BaseException) -> OSError:
    """Converts boto3's `error`. Only the response's code is kept, since its message can quote a key."""
    if not isinstance(error, ClientError):
        return OSError(f"S3 failed for {uri}: {error}")
    code = error.response.get("Error", {}).get("Code", "")
    if code in ("NoSuchKey", "404"):
        return FileNotFoundError(f"{uri} does not exist")
    if code == "NoSuchUpload":
        return FileNotFoundError(f"the upload to {uri} was aborted")
    if code in ("PreconditionFailed", "ConditionalRequestConflict"):
        return FileExistsError(f"{uri} has been written by someone else")
    return OSError(f"S3 answered {code} for {uri}{_ERROR_HINTS.get(code, '')}")


_ERROR_HINTS = {
    "NoSuchBucket": ": the bucket does not exist",
    "InvalidAccessKeyId": ": the credentials are wrong",
    "SignatureDoesNotMatch": ": the credentials are wrong",
    "ExpiredToken": ": the credentials have expired",
    "AccessDenied": ": these credentials lack permission",
}


def list_pages(
    uri: str,
    timeout_seconds: float = RETRY_TIMEOUT_SECONDS,
    operation: str = "ListObjectsV2",
    **options: Any,
) -> Iterator[dict[str, Any]]:
    """Yields the pages of the listing `operation` for the prefix `uri`, with the request's `options`.

    Each page is retried for `timeout_seconds`, which the paginator of `client.get_paginator` would not do.
    """
    bucket, prefix = split_uri(uri)
    send_request = getattr(get_client(), botocore.xform_name(operation))
    paginator = Paginator(
        lambda **arguments: call_with_retries(uri, partial(send_request, **arguments), timeout_seconds),
        _load_paginator_model().get_paginator(operation),
        get_client().meta.service_model.operation_model(operation),
    )
    for page in paginator.paginate(Bucket=bucket, Prefix=prefix, **options):
        yield page
    if page.get("IsTruncated"):  # an erasure must not take part of a listing for all of it
        raise OSError(f"S3 truncated {operation} for {uri}, and gave no token for the next page")


@cache
def _load_paginator_model() -> Any:
    return botocore.session.get_session().get_paginator_model("s3")


def list_objects(uri: str) -> Iterator[dict[str, Any]]:
    return (entry for page in list_pages(uri) for entry in page.get("Contents", ()))


def get_object(uri: str) -> tuple[bytes, str]:
    """Returns the content and ETag of the object `uri`."""

    def read_object() -> tuple[bytes, str]:
        response = get_client().get_object(**to_object_arguments(uri))
        return response["Body"].read(), response["ETag"]

    return call_with_retries(uri, read_object)


def to_object_arguments(uri: str) -> dict[str, str]:
    """Returns boto3's `Bucket` and `Key` arguments for `uri`."""
    return dict(zip(("Bucket", "Key"), split_uri(uri), strict=True))


def check_connection(uri: str) -> None:
    """Raises `OSError` without retrying if the endpoint, bucket or credentials of `uri` are invalid."""
    call_with_retries(uri, get_client, 0)
    next(list_pages(uri, 0, MaxKeys=1))
