"""The types of the JSON that commands print and that a sweep's directory holds. Nothing here imports torch.

Values are plain dicts. A key that an earlier release did not write is `NotRequired`.
"""
