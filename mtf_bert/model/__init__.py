"""BERT over named dimensions. The mathematics knows neither how it is split nor how it is stored."""
