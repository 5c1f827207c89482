"""DFT codes as calculators, whose k-points follow each cell. **Start with `code.py`.**"""
