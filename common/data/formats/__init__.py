"""The forms that users have their data in. Each opens as a `Dataset`."""
