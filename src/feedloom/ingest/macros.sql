-- Macros that convert a cell's text `t` to a value. Each parser returns NULL for text that it cannot parse.
-- Options are passed as SQL variables, so user input is never part of a statement.

CREATE MACRO trim_cell(t) AS nullif(trim(t, ' ' || chr(9) || chr(10) || chr(13) || chr(160) || chr(0)), '');

-- A row of such cells is spacing, or the horizontal rule under a header.
CREATE MACRO is_blank(t) AS t IS NULL OR regexp_full_match(t, '[-=–—\s\pZ\x00]*');

-- The null markers of databases, spreadsheets and statistics packages.
CREATE MACRO is_null_marker(t) AS lower(t) IN ('nan', 'na', 'n/a', '#n/a', '<na>', 'nat', 'null', 'none', '-', '\n')
    OR starts_with(t, '0000-00-00');
CREATE MACRO nullif_marker(t) AS CASE WHEN NOT is_null_marker(t) THEN t END;

-- Only the markers that cannot be a real name, title or tag.
CREATE MACRO nullif_strict_marker(t) AS CASE WHEN t NOT IN ('NULL', '\N', '<NA>', '#N/A', 'NaN') THEN t END;

-- No field has both thousands and fractions, so a single comma is a decimal separator.
CREATE MACRO parse_number(t) AS try_cast(replace(replace(t, ',', '.'), '−', '-') AS DOUBLE);
CREATE MACRO strip_zero_fraction(t) AS regexp_replace(t, '[.,]0+$', '');

CREATE MACRO drop_nulls(elements) AS [element FOR element IN elements IF element IS NOT NULL];
CREATE MACRO deduplicate_list(elements) AS list_filter(elements, lambda e, n: list_position(elements, e) = n);

CREATE MACRO is_bracketed(t) AS regexp_full_match(t, '(?s)\[.*\]|\{\}') OR (t LIKE '{%}' AND NOT json_valid(t));
CREATE MACRO is_nested(t) AS CASE WHEN t[1] IN ('[', '{') THEN json_valid(t) OR t[2] = '''' END;

-- An object, or a list that may contain lists or objects.
CREATE MACRO has_nested_labels(t) AS regexp_matches(t, '(?s)^\{\s*["''][^"'']*["'']\s*:|^\[.*[\[{]');

-- The start of a list or an object in JSON or Python syntax, as opposed to a label such as [draft].
CREATE MACRO is_serialised_collection(t) AS regexp_matches(t, '^\[*(\{\s*["''][^"'']*["'']\s*:|\[\s*["''])');

-- Parses the list syntaxes of JSON, Python, numpy, DuckDB and Postgres, or else splits at `separator`.
-- A list without quotes is recognised only if `all_bracketed`, that is, if every cell of the column is a list.
CREATE MACRO parse_list(t, all_bracketed, separator) AS drop_nulls([nfc_normalize(trim_cell(part)) FOR part IN coalesce(
    CASE WHEN starts_with(t, '[') AND json_valid(t) THEN from_json(t, '["VARCHAR"]')
         WHEN is_serialised_collection(t) AND starts_with(t, '{') THEN [t]
         WHEN all_bracketed OR regexp_matches(t, '^\[[''"]') THEN
             try_cast('[' || regexp_replace(t[2:-2], '([''"])\s+([''"])', '\1, \2', 'g') || ']' AS VARCHAR[]) END,
    string_split(t, separator),
    []
)]);

-- Times are in Unix milliseconds. The cast through text applies the session's time zone to a time without an offset.
CREATE MACRO to_epoch_ms(t) AS epoch_us(try_cast(t::VARCHAR AS TIMESTAMPTZ)) / 1e3;

-- If `unit` is NULL it is inferred from the magnitude of `n`, which is unambiguous from 1973 to 2286.
CREATE MACRO number_to_epoch_ms(n, unit) AS CASE
    WHEN unit = 'excel' THEN
        to_epoch_ms(make_timestamp(CASE WHEN abs(n) < 3e6 THEN round((n - 25569) * 86400) * 1e6 END::BIGINT))
    WHEN unit = 's' OR (unit IS NULL AND abs(n) <= 1e11) THEN n * 1e3
    WHEN unit = 'ms' OR (unit IS NULL AND abs(n) < 1e13) THEN n
    WHEN unit = 'us' OR (unit IS NULL AND abs(n) BETWEEN 1e14 AND 1e16) THEN n / 1e3
    WHEN unit = 'ns' OR (unit IS NULL AND abs(n) BETWEEN 1e17 AND 1e19) THEN n / 1e6
END;

CREATE MACRO is_no_expiry_marker(t) AS
    regexp_full_match(lower(t), '(0|-1)(\.0+)?|9999\D?12\D?31.*|9{8,}(\.0+)?|infinity|never');

CREATE MACRO is_time_of_day(t) AS regexp_full_match(t, '(?i)\d?\d:\d\d(:\d\d([.,]\d+)?)?\pZ*([AP]M)?');

CREATE MACRO is_iso_8601(t) AS
    regexp_full_match(t, '\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?(Z|[+-]\d\d(:?\d\d)?)?)?)?');

CREATE MACRO split_datetime(t) AS regexp_extract(
    -- Removes ordinal suffixes, as in 31st, and the time zone name that JavaScript writes after the offset.
    regexp_replace(upper(t), '(\d)(?:ST|ND|RD|TH)\b|([+-]\d{4}) \(.*\)$', '\1\2', 'g'),
    '^(?:(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,? )?([^:]+?)' ||
    '(?:[T ,]+(\d?\d:\d\d)(:\d\d(?:[.,]\d+)?)?\pZ*([AP]M)?\pZ*(Z|UTC|GMT)?([+-]\d\d(?::?\d\d)?)?)?$',
    ['date', 'hour_minute', 'seconds', 'am_pm', 'utc', 'offset']
);

-- The date's components in `t` are separated by single spaces.
CREATE MACRO parse_date(t, month_first) AS CASE
    WHEN regexp_full_match(t, '\d{4} \d+ \d+') THEN try_strptime(t, '%Y %m %d')
    WHEN regexp_matches(t, '[A-Z]') THEN
        try_strptime(t, ['%d %b %y', '%d %b %Y', '%d %B %Y', '%b %d %Y', '%B %d %Y', '%Y %b %d'])
    WHEN month_first THEN try_strptime(t, ['%m %d %y', '%m %d %Y'])
    ELSE try_strptime(t, ['%d %m %y', '%d %m %Y'])
END::DATE;

-- `parts` is a result of split_datetime.
CREATE MACRO parse_datetime_ms(parts, month_first) AS to_epoch_ms(
    parse_date(regexp_replace(parts['date'], '[-/., ]+', ' ', 'g'), month_first) || ' '
    || CASE WHEN parts['hour_minute'] = '' THEN '00:00'
            ELSE strftime(try_strptime(parts['hour_minute'] || parts['am_pm'], ['%H:%M', '%I:%M%p']), '%H:%M') END
    || coalesce(nullif(replace(parts['seconds'], ',', '.'), ''), ':00')
    || CASE WHEN parts['offset'] != '' THEN parts['offset'] WHEN parts['utc'] != '' THEN 'Z' ELSE '' END
);

-- Parses basic ISO 8601, the Common Log Format, and ctime with or without an offset.
CREATE MACRO parse_log_timestamp_ms(t) AS coalesce(
    to_epoch_ms(try_strptime(t, ['%Y%m%dT%H%M%S', '%a %b %d %H:%M:%S %Y'])),
    to_epoch_ms(try_strptime(
        regexp_replace(t, '(Z$|UTC|GMT)', '+00'),
        ['%Y%m%dT%H%M%S%z', '%d/%b/%Y:%H:%M:%S %z', '%a %b %d %H:%M:%S %z %Y']
    ))
);

CREATE MACRO parse_timestamp_ms(t, unit, month_first) AS CASE
    WHEN is_iso_8601(t) THEN to_epoch_ms(t)
    ELSE coalesce(
        number_to_epoch_ms(parse_number(t), unit),
        parse_datetime_ms(split_datetime(t), month_first),
        parse_log_timestamp_ms(t)
    )
END;
