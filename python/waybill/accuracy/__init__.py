"""The accuracy suite, which `python -m waybill.accuracy` runs. Not a public API."""
