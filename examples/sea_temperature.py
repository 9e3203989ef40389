"""Fill the cloud gaps in a sea-surface temperature map, and coarsen it. The field, land and clouds are synthetic."""

import argparse

import numpy as np
import xarray
from PIL import Image, ImageDraw

import nbconv

COLDEST, WARMEST = -2, 32  # degrees Celsius
COLOURS = np.array([(20, 20, 110), (40, 130, 200), (130, 210, 190), (250, 220, 100), (190, 30, 30)])
LAND, GAP = (90, 90, 90), (255, 255, 255)
LABEL_HEIGHT = 32


def synthetic_day(rng):
    """On a half-degree grid: the true field, which is NaN over land, and what a satellite sees of it between clouds."""
    grid = {"lat": np.arange(89.75, -90, -0.5), "lon": np.arange(0.25, 360, 0.5)}

    def blobs(size):
        noise = xarray.DataArray(rng.standard_normal((360, 720), np.float32), grid)
        smooth = nbconv.ndimage.gaussian_filter(noise, size, mode=("reflect", "wrap"))
        return (smooth - smooth.mean()) / smooth.std()

    eddies = blobs(10)
    truth = (eddies + 1 + 27 * np.cos(np.radians(eddies.lat)) ** 2).where(blobs(25) < 0.6)
    truth = truth.astype(np.float32).rename("sst").assign_attrs(units="degC")
    return truth, truth.where(blobs(3) < 0.5)


def panel(label, field, is_land):
    """A map under its label. A coarse field is enlarged to the size of `is_land`."""
    values = np.kron(field, np.ones(np.floor_divide(is_land.shape, field.shape)))
    levels = np.linspace(COLDEST, WARMEST, len(COLOURS))
    pixels = np.stack([np.interp(values, levels, channel) for channel in COLOURS.T], -1)
    pixels[np.isnan(values)] = GAP
    pixels[np.isnan(values) & is_land] = LAND
    picture = Image.fromarray(np.pad(pixels.astype(np.uint8), [(LABEL_HEIGHT, 4), (4, 4), (0, 0)], constant_values=255))
    ImageDraw.Draw(picture).text((4, LABEL_HEIGHT / 2), label, "black", anchor="lm", font_size=18)
    return np.asarray(picture)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="sea_temperature.png")
    arguments = parser.parse_args()

    truth, sst = synthetic_day(np.random.default_rng(0))
    bell = np.exp(-0.5 * (np.arange(-8, 9) / 2) ** 2)
    kernel = np.outer(bell, bell) / bell.sum() ** 2

    # Longitude wraps round, and latitude does not. Each missing value's weight goes to the others in its window.
    smooth = nbconv.conv(
        sst, kernel, axes=("lat", "lon"), padding="same", padding_mode=("replicate", "circular"), nan_policy="omit"
    )
    filled = sst.fillna(smooth).where(truth.notnull())
    coarse = nbconv.avg_pool(sst, 4, axes=("lat", "lon"), nan_policy="omit")

    is_cloud = sst.isnull() & truth.notnull()
    for name, field in {"observed": sst, "filled": filled}.items():
        print(f"{name:>8}: {float(1 - field.count() / truth.count()):.2%} of the sea is missing")
    print(f"RMS error under the clouds: {float(((filled - truth).where(is_cloud) ** 2).mean()) ** 0.5:.2f} degC")
    print(f"Coarse grid: {dict(coarse.sizes)}, from lat {float(coarse.lat[0])}, lon {float(coarse.lon[0])}")

    fields = {
        f"Synthetic sea temperature, from {COLDEST} (blue) to {WARMEST} °C (red); land is grey": truth,
        "Observed; clouds are white": sst,
        "Gaps filled by conv": filled,
        "Means over 2° by avg_pool": coarse,
    }
    panels = [panel(label, field, truth.isnull().values) for label, field in fields.items()]
    Image.fromarray(np.vstack([np.hstack(panels[:2]), np.hstack(panels[2:])])).save(arguments.output)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
