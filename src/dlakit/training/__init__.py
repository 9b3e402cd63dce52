"""Caffe's nets and solvers, on the float executor."""
