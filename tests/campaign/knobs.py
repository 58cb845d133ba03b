import os

SEED, SCALE = int(os.environ.get("CAMPAIGN_SEED", 0)), float(os.environ.get("CAMPAIGN_SCALE", 1))
