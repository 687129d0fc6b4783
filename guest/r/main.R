# Runs R cells one after another, with base R only. rooms/features/cells.py is the other end.
# Stdin is a socket to the host. A request is one line of R, and a reply is one line of JSON.
# All of this is in an environment of its own, which a cell's names and `rm` do not reach.
local(envir = new.env(parent = baseenv()), {
  if (!l10n_info()[["UTF-8"]]) Sys.setlocale("LC_CTYPE", "C.UTF-8")
  folder <- dirname(sub("^--file=", "", grep("^--file=", commandArgs(), value = TRUE)[1]))
  for (part in c("json.R", "plots.R")) sys.source(file.path(folder, part), environment())
  count <- 0

  # Each message has a connection of its own, since a cell may call closeAllConnections().
  with_host <- function(mode, use) {
    connection <- file("stdin", mode)
    on.exit(close(connection))
    use(connection)
  }

  send <- function(text) with_host("w", function(to) writeLines(text, to, sep = "", useBytes = TRUE))
  receive <- function() with_host("r", function(from) readLines(from, 1, encoding = "UTF-8"))

  # Sets or removes variables, and returns the argument that would undo that.
  swap_environment <- function(variables) {
    if (!length(variables)) return(NULL)
    variables <- unlist(variables)
    before <- Sys.getenv(names(variables), NA, names = TRUE)
    Sys.unsetenv(names(variables))
    if (!all(is.na(variables))) do.call(Sys.setenv, as.list(variables[!is.na(variables)]))
    before
  }

  call_text <- function(condition) {
    call <- conditionCall(condition)
    is_ours <- is.null(call) || identical(call, quote(eval(statement, globalenv())))
    if (is_ours) "" else paste0(" in ", deparse(call, nlines = 1))
  }

  show_warning <- function(condition) {
    if (getOption("warn") >= 2) return()
    if (getOption("warn") >= 0) {
      cat("Warning", call_text(condition), ": ", conditionMessage(condition), "\n", sep = "", file = stderr())
    }
    invokeRestart("muffleWarning")
  }

  # The places in cells that are on the stack, innermost first.
  places <- function(references) {
    files <- vapply(references, function(it) paste0("", attr(it, "srcfile")$filename), "")
    references <- references[startsWith(files, "<cell ")]
    place <- function(it) sprintf("    at %s:%d", attr(it, "srcfile")$filename, it[1])
    utils::head(rle(rev(vapply(references, place, "")))$values, 20)
  }

  failure <- function(name, message, traceback, exit_code = 1) {
    list(exit_code = exit_code, error = list(name = name, message = message, traceback = traceback))
  }

  # Prints through the global environment, where a cell's own `print` methods are.
  print_value <- function(value) eval(quote(base::print(x)), list(x = value), globalenv())

  describe <- function(value, limit) {
    reply <- list(text = paste(utils::capture.output(invisible(print_value(value))), collapse = "\n"))
    if (!nzchar(reply$text)) return(list())
    tryCatch(c(reply, encode_value(value, limit)), error = function(error) {
      c(reply, value_omitted = conditionMessage(error), truncated = inherits(error, "tooLarge"))
    })
  }

  # As at R's prompt, each visible value is printed. The last one is the cell's result instead.
  execute <- function(request, name, state) {
    code <- strsplit(sub("^\ufeff", "", request$code), "\r\n|\r|\n")[[1]]
    if (!is.null(request$inputs)) eval(str2expression(request$inputs), globalenv())
    statements <- parse(text = c(code, ""), srcfile = srcfilecopy(name, code), keep.source = TRUE)
    state$is_parsed <- TRUE
    for (index in seq_along(statements)) {
      state$statement <- attr(statements, "srcref")[index]
      statement <- statements[[index]]
      result <- withVisible(eval(statement, globalenv()))
      if (result$visible && index == length(statements)) return(describe(result$value, request$limit))
      if (result$visible) print_value(result$value)
    }
    list()
  }

  attempt <- function(request) {
    name <- sprintf("<cell %d>", count <<- count + 1)
    state <- new.env()
    remember_stack <- function(error) state$stack <- lapply(sys.calls(), attr, "srcref")
    tryCatch(allowInterrupts(Sys.sleep(0)), interrupt = identity) # one that came too late for the last cell
    send(" ")
    tryCatch(
      withCallingHandlers(allowInterrupts(execute(request, name, state)), warning = show_warning, error = remember_stack),
      interrupt = function(condition) failure("Interrupted", "The cell was interrupted.", "Interrupted", 130),
      error = function(error) {
        message <- paste(conditionMessage(error), collapse = "\n")
        if (is.null(state$is_parsed)) return(failure("SyntaxError", message, paste("Error:", message)))
        lines <- c(paste0("Error", call_text(error), ": ", message), places(c(state$statement, state$stack)))
        failure(sub("^simpleError$", "Error", class(error)[1]), message, paste(lines, collapse = "\n"))
      }
    )
  }

  suspendInterrupts(while (length(line <- receive())) {
    request <- eval(str2lang(line))
    swap_environment(request$env)
    if (request$reseed) set.seed(NULL)
    before <- swap_environment(request$cell_env)
    reply <- attempt(request)
    swap_environment(before)
    display_plots()
    send(paste0(encode_reply(reply, request$limit), "\n"))
  })
})
