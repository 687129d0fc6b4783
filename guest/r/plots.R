# Makes a PNG file of each page that is drawn on the default device, and sends it as a display.

MARKER <- "\x1e\x1bsandroom\x1f0"
PIECE <- 4000 # bytes, so that no other writer of the pipe can come between a line's parts
DIGITS <- utf8ToInt(paste(c(LETTERS, letters, 0:9, "+", "/"), collapse = ""))

plot_files <- character() # for each device, the pattern of its pages' names

options(device = function(...) {
  pattern <- tempfile("plot", tempdir(check = TRUE), "-%06d.png")
  grDevices::png(pattern, width = 840, height = 630, res = 120)
  plot_files <<- c(plot_files, structure(pattern, names = grDevices::dev.cur()))
})

base64 <- function(bytes) {
  padding <- -length(bytes) %% 3
  groups <- colSums(matrix(c(as.integer(bytes), integer(padding)), 3) * c(65536, 256, 1))
  codes <- DIGITS[rbind(groups %/% 262144, groups %/% 4096, groups %/% 64, groups) %% 64 + 1]
  codes[length(codes) + 1 - seq_len(padding)] <- utf8ToInt("=")
  intToUtf8(codes)
}

send_event <- function(json) {
  starts <- seq(1, nchar(json), PIECE)
  separators <- c(rep("+", length(starts) - 1), " ")
  # The first connection is the real stdout, whatever `sink` has done.
  for (line in paste0(MARKER, separators, substring(json, starts, starts + PIECE - 1), "\n")) {
    cat(line, file = getConnection(1))
  }
}

# A device's number is used again once it is closed, so its file tells whether it is still ours.
is_own_device <- function(number, pattern) identical(attr(.Devices[[number]], "filepath"), pattern)

display_plots <- function() {
  for (index in seq_along(plot_files)) {
    number <- as.integer(names(plot_files)[index])
    pattern <- plot_files[[index]]
    if (is_own_device(number, pattern)) try(grDevices::dev.off(number))
    for (file in Sys.glob(sub("%06d", "*", pattern, fixed = TRUE))) {
      image <- base64(readBin(file, "raw", file.size(file)))
      if (nzchar(image)) send_event(paste0('{"type":"display","data":{"text/plain":"<plot>","image/png":"', image, '"}}'))
      unlink(file)
    }
  }
  plot_files <<- character()
}
