"""The workflow's steps that prepare data. Each reads its recipe, and calls `data` to do the work."""

from maskmill.data.edits.build import build_edits
from maskmill.data.fetch.steps import crawl_list, fetch_file
from maskmill.data.images.build_features import build_features
from maskmill.data.store.build import build_store
from maskmill.data.store.screen import build_screen
from maskmill.data.text.build_pmi import build_study_table

__all__ = [
    "build_edits",
    "build_features",
    "build_screen",
    "build_store",
    "build_study_table",
    "crawl_list",
    "fetch_file",
]
