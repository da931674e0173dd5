def letters(response):
    return sum(map(ord, response)) % 7 / 7
