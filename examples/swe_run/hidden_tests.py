"""The tests that score an attempt, which never sees them."""

import unittest

from stats import median


class Median(unittest.TestCase):
    def test_sorted_values(self):
        self.assertEqual(median([1, 2, 3]), 2)

    def test_unsorted_values(self):
        self.assertEqual(median([3, 1, 2]), 2)

    def test_an_even_count(self):
        self.assertEqual(median([1, 2, 3, 4]), 2.5)
