// The client's entry point for Node, where a room can also upload and download local files.
import { localFiles } from "./room.js";

localFiles.load = () => import("./local_files.js");

export * from "./index.js";
