# Writes replies and R's values as JSON, with the tags of sandroom/api/tagged.py.

NUMBER_TAGS <- c("NaN" = "7ff8000000000000", "Inf" = "7ff0000000000000", "-Inf" = "fff0000000000000")

tag <- function(kind, text) sprintf('{"$sandroom":["%s","%s"]}', kind, text)

strings <- function(texts) {
  texts <- iconv(enc2utf8(texts), "UTF-8", "UTF-8", sub = "byte")
  texts <- gsub('(["\\\\])', "\\\\\\1", texts, perl = TRUE)
  special <- grepl("[\\x01-\\x1f]", texts, perl = TRUE)
  for (code in if (any(special)) 1:31) {
    texts[special] <- gsub(intToUtf8(code), sprintf("\\u%04x", code), texts[special], fixed = TRUE)
  }
  sprintf('"%s"', texts)
}

array_of <- function(items) paste0("[", paste(items, collapse = ","), "]")

object_of <- function(keys, items) {
  if ("$sandroom" %in% keys || anyDuplicated(keys) || !all(nzchar(keys))) stop("its names are not all distinct")
  paste0("{", paste(strings(keys), items, sep = ":", collapse = ","), "}")
}

atoms <- function(values) {
  items <- if (inherits(values, "Date")) {
    tag("date", format(values, "%Y-%m-%d"))
  } else if (is.factor(values) || is.character(values)) {
    strings(as.character(values))
  } else if (is.object(values)) {
    stop("it holds an object of class ", class(values)[1])
  } else if (is.logical(values)) {
    tolower(values)
  } else if (is.numeric(values)) {
    ifelse(is.finite(values), sprintf("%.17g", as.double(values)), tag("number", NUMBER_TAGS[paste(values)]))
  } else {
    stop("it holds a value of type ", typeof(values))
  }
  is_missing <- if (is.double(values)) is.na(values) & !is.nan(unclass(values)) else is.na(values)
  replace(as.character(items), is_missing, "null")
}

# A vector of one is a scalar, a data frame is its columns, and a matrix is its rows.
to_json <- function(value, is_column = FALSE) {
  if (is.null(value)) return("null")
  if (length(dim(value)) > 1 && !is.data.frame(value)) {
    if (is.object(value)) stop("it holds an object of class ", class(value)[1])
    return(array_of(apply(value, 1, to_json, is_column = TRUE)))
  }
  if (is.list(value) && is.object(value) && !is.data.frame(value)) stop("it holds an object of class ", class(value)[1])
  if (!is.list(value) && !is.atomic(value)) stop("it holds a value of type ", typeof(value))
  items <- if (is.list(value)) vapply(value, to_json, "", is_column = is.data.frame(value)) else atoms(value)
  if (!is.null(names(value)) && !is_column) return(object_of(names(value), items))
  if (is.atomic(value) && length(value) == 1 && !is_column) items else array_of(items)
}

encode_value <- function(value, limit) {
  json <- if (utils::object.size(value) <= 8 * limit) to_json(value)
  if (is.null(json) || nchar(json, "bytes") > limit) stop(errorCondition("it is too large", class = "tooLarge"))
  list(value = json, is_tagged = grepl('"$sandroom"', json, fixed = TRUE))
}

# The reply's `value` is JSON already. Each text is cut so that its JSON takes at most `limit` bytes.
encode_reply <- function(reply, limit) {
  if (!length(reply)) return("{}")
  is_cut <- FALSE
  cut <- function(text) {
    text <- iconv(enc2utf8(text), "UTF-8", "UTF-8", sub = "byte")
    while (nchar(strings(text), "bytes") > limit) {
      text <- substr(text, 1, min(nchar(text), limit) * 7 / 8)
      is_cut <<- TRUE
    }
    text
  }
  value <- reply[["value"]]
  reply <- rapply(reply[names(reply) != "value"], cut, "character", how = "replace")
  reply$truncated <- is_cut || isTRUE(reply$truncated)
  object_of(c(names(reply), if (length(value)) "value"), c(vapply(reply, to_json, ""), value))
}
