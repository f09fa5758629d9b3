"""What `cycle` decides and stores: the periods of a log, their faults, each lesson, and the folder of releases."""
