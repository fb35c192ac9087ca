"""The web page behind `art-hipfire view`. It only reads, and needs neither torch nor a network."""
