# It is named here, so that the driver can have it imported before it has loaded torch itself.
PRELOAD = f"{__name__}.preload"
