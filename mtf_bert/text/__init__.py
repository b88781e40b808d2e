"""This package reads users' corpora, tables and inputs. It needs no TensorFlow."""
