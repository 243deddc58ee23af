"""The `trainer` commands. They only parse and print.

Heavy imports wait inside each command, so that --help is instant.
"""
