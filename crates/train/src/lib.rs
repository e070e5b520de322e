//! Training: blocks and their scaling, the optimizer, data, and the files of a run.
