"""The warm start of a script: it is forked from a parent that has imported its installed packages.

Only `client` runs in raytrain's own process. The rest runs in the script's Python, so it needs nothing but
the standard library of Python 3.9.
"""
