"""Deletes S3 objects in batches, and the versions that a versioned bucket keeps of deleted objects."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import batched

from orchestration.store.backends import s3

BATCH_SIZE = 1000
"""The maximum number of keys in one `DeleteObjects` request."""


def delete_objects(uri: str, objects: Iterable[dict[str, str]]) -> None:
    """Tries every object, and then raises `OSError` if S3 refused any.

    Args:
        uri: A location in the objects' bucket.
        objects: Each one's `Key`, and `VersionId` if that version is to be deleted.
    """
    request, errors = partial(s3.get_client().delete_objects, Bucket=s3.split_uri(uri)[0]), []
    for batch in batched(objects, BATCH_SIZE):
        response = s3.call_with_retries(uri, partial(request, Delete={"Objects": list(batch), "Quiet": True}))
        errors += [
            error
            for error in response.get("Errors", ())
            if error["Code"] not in ("NoSuchKey", "NoSuchVersion")
        ]
    if errors:
        codes = ", ".join(sorted({error["Code"] for error in errors}))
        raise OSError(f"S3 answered {codes} for {len(errors):,} objects, such as {errors[0]['Key']}")


def delete_old_versions(uri: str, is_included: Callable[[str], bool], dry_run: bool) -> int:
    """Deletes noncurrent versions and then delete markers, and returns the number of those versions.

    Args:
        uri: The prefix to list.
        is_included: Is given each key without that prefix, and says whether its versions are to be deleted.
        dry_run: Whether only to count them.
    """
    if not _may_have_versions(uri):
        return 0
    prefix, versions, markers = s3.split_uri(uri)[1], [], []
    for page in s3.list_pages(uri, operation="ListObjectVersions"):
        versions += [entry for entry in page.get("Versions", ()) if not entry["IsLatest"]]
        markers += page.get("DeleteMarkers", ())
    versions, markers = (
        [
            {"Key": entry["Key"], "VersionId": entry["VersionId"]}
            for entry in entries
            if is_included(entry["Key"].removeprefix(prefix))
        ]
        for entries in (versions, markers)
    )
    if not dry_run:
        delete_objects(uri, versions)
        delete_objects(uri, markers)  # without its marker, a remaining version becomes current again
    return len(versions)


def _may_have_versions(uri: str) -> bool:
    try:
        return "Status" in s3.call_with_retries(
            uri, partial(s3.get_client().get_bucket_versioning, Bucket=s3.split_uri(uri)[0])
        )
    except OSError as error:  # some services have no versioning; after any other error, the listing decides
        return "NotImplemented" not in str(error)
