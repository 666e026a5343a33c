"""Follows the values that cross between a running model's modules, and finds where they went bad.

`interception.py` sees each call of a module. `recorder.py` notes what crosses in a `Log`, and `readings.py` has that
measured on its device. `origin.py` and `modules.py` read a finished log, and know nothing of torch.
"""
